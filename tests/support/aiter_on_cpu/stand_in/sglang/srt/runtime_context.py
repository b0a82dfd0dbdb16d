def publish(arguments, role):
    pass
