"""Policy, written once for every framework and release. docs/architecture.md is the map."""
