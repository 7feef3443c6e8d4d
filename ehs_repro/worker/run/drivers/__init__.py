"""Play a case's requests, and read what is saved as a client would."""
