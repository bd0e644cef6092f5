"""Turns a protobuf model into a checked graph whose nodes are bound to lowerings."""
