"""A Django project that calls the service `api`: `gunicorn django_app.wsgi`."""
