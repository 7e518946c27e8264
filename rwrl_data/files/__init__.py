"""Files and their containers, with no knowledge of episodes."""
