"""The one way to run a plugin in another process, where its crash or hang harms nothing else.

A *service* is a class whose instance lives in the worker process. The host calls its methods
through a `Worker`. Its `MESSAGE_TYPES`, if it has any, are the attrs classes and enumerations that
may be sent besides the contract's.

An isolated backend is a `proxy` in the host, whose `remote` calls the service in `hosting`.
"""
