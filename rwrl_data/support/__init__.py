"""What any program needs: errors, argument checks, nests, atomic writes and threads."""
