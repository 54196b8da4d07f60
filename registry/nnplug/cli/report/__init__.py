"""Plans and backends, described for people: as data, as tables, and as a web page."""
