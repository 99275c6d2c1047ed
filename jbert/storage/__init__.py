"""Files on a disk, in a bucket or on the hub."""
