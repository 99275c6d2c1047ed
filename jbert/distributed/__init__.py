"""Devices and hosts: what they are, how they are arranged, and how they agree."""
