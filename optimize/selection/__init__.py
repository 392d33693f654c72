"""Choosing among candidates, and judging the choice: the leaderboard, racing, the plan, the verdict."""
