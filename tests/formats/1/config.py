import jbert


def get_config():
    config = jbert.load_config("tiny")
    config.data.train = "store"
    config.model.update(layers=1, hidden=8, feed_forward=8, max_positions=32)
    config.optimizer.learning_rate = 0.05
    config.train.update(steps=4, batch_size=4, seq_len=32, log_every=1, save_every=2)
    return config
