"""A project for test_django.py, which runs it in processes of its own."""

import django

SECRET_KEY = "test"
USE_TZ = True
INSTALLED_APPS = ["django_dramatiq"]
SHARED = {"timeout": 60, "transaction_mode": "IMMEDIATE"}
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3", "OPTIONS": SHARED}}
PACKAGE = "django.tasks" if django.VERSION >= (6,) else "django_tasks"
TASKS = {
    "default": {"BACKEND": "paceq.django.Backend", "QUEUES": ["default", "mail"]},
    "second": {"BACKEND": "paceq.django.Backend", "QUEUES": ["default", "bulk"]},
    "open": {"BACKEND": "paceq.django.Backend", "QUEUES": []},
    "limited": {"BACKEND": "paceq.django.Backend", "OPTIONS": {"rate": "1/s"}},
    "immediate": {"BACKEND": f"{PACKAGE}.backends.immediate.ImmediateBackend"},
}
DRAMATIQ_BROKER = {
    "BROKER": "paceq.Broker",
    "OPTIONS": {},
    "MIDDLEWARE": [
        "dramatiq.middleware.TimeLimit",
        "dramatiq.middleware.Retries",
        "django_dramatiq.middleware.AdminMiddleware",
    ],
}
