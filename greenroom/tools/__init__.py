"""Programs behind the command line. Nothing else imports them."""
