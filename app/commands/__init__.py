"""What each command does. They are imported when they run, since they load torch."""
