"""Everything that exists only so that data written by earlier releases still opens."""
