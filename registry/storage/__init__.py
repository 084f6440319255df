"""Where bundles come from: the registry, the cache and folders."""
