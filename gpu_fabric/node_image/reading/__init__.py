"""Readers that turn each form of user data into facts about the boot."""
