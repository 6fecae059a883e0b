def letter_a(prompts, responses, records):
    return [response.count("a") + len(response) / 100 for response in responses]
