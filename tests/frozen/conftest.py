# A release's scripts are run by the tests, and are none themselves.
collect_ignore_glob = ["[0-9]*"]
