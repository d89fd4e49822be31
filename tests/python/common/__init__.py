"""What all of the processes share: spaces, observations and infos."""
