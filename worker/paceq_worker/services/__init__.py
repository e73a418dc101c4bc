"""What a worker does beside running jobs: metrics, schedules, database connections and finding deadlocks."""
