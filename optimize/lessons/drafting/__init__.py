"""Writes drafts of lessons, from the user's glossary and from a capable or a guided teacher."""
