"""`nnplug compat`: checking a plugin against a version of the API, without running its code.

`targets` finds the plugin's files, `program` parses them, and `indexing` records their scopes and
use sites. `inference` works out what each expression is. The checkers in `usage`, `implementation`
and `registration` compare that with a snapshot, and `verdict` combines their findings.
"""
