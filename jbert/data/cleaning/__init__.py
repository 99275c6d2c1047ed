"""From a crawl to a corpus: `jbert clean`. docs/cleaning.md gives the rules."""
