"""Turn files of any supported format into records (`records.open_file`), and records into documents (`reader`)."""
