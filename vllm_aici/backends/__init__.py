"""The engines that can run controllers. No other package knows one."""
