"""A module for each library, so that a contender imports only its own."""
