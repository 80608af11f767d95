"""--streaming: shards are read a piece at a time as training reaches them, each by one rank."""
