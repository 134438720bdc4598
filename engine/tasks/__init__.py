"""The entry points of the command line's `task=`."""
