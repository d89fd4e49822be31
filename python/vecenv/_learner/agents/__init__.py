"""The vector envs for PettingZoo. vecenv/pettingzoo.py gives them their public names."""
