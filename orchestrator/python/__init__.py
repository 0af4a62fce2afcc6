"""parorch is a command: see `parorch --help`."""
