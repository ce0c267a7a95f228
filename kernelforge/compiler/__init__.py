"""From specs to a release: plan, lower, compile, link and publish. Only worker processes import TileLang."""
