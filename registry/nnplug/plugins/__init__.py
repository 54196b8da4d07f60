"""The plugin registry: finding plugins, checking their versions, and holding their backends."""
