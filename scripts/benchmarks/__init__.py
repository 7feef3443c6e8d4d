"""Each benchmark prints a Markdown table, with its baseline measured in the same run."""
