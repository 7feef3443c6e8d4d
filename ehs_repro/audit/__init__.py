"""The `audit` command: a read-only scan of saved hidden states for damage.

The scanned files together are the corpus. Each file is checked by itself (see `saved_files`), then
compared with the other files, and with --model a sample is recomputed. A finding is certain only if
no healthy file could look the same. Any other finding is "in doubt", and --regenerate does not list
the file for it.
"""
