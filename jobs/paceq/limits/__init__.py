"""Limits as users hold them: changing one, settling a cost, and spending it from code that is not a job."""
