"""Engines that run as HTTP servers, whether we start them or the user does."""
