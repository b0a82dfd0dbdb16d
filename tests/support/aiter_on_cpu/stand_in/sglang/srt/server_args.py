ServerArgs = dict
