import os

SECRET_KEY = "only an example"
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "django_app.urls"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}

INSTALLED_APPS = ["discovery.contrib.django"]
DISCOVERY = {
    "URL": os.environ.get("DISCOVERY_URL", "memory://"),
    "OPTIONS": {"cache_dir": os.environ.get("CACHE_DIR")},
    "SERVICES": ["api"],
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["console"], "level": "WARNING"},
}
