"""Servers, the wire protocol and remote pools."""
