"""The rules that more than one family of targets uses."""
