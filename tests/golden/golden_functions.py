def not_a_seventh(record):
    return record["id"] % 7


def shout(record):
    return {**record, "text": record["text"].upper()}


def halves(record):
    middle = len(record["text"]) // 2
    return [{"text": record["text"][:middle]}, {"text": record["text"][middle:]}]
