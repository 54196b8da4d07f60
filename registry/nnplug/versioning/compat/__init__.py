"""`nnplug compat`: checking a plugin against a version of the API, without running its code.

`targets` finds the plugin's files, `program` parses them, and `indexing` records their scopes and
use sites. `inference` works out what each expression is, `folding` what it equals, and `guards`
whether it runs. The checkers compare that with a snapshot:

- `packaging`: its own modules, and the libraries that it imports;
- `usage` and `arguments`: the names that it reads, and the calls that it makes;
- `implementation`, `results` and `handles`: what the host will call, and get back;
- `registration`: its entry point, its hook and its declaration.

`upgrading` adds what a later version offers, and `verdict` combines it all.
"""
