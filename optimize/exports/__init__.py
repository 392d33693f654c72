"""An experience in forms that run without this package."""
