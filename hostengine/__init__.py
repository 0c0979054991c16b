"""A GPU monitoring host engine. Its interfaces are its command, REST API and metrics; these modules are private."""
