"""What every other package builds on: errors, limits, files, the cache, box geometry and facts about the machine."""
