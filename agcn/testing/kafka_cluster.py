"""librdkafka's built-in cluster, which speaks Kafka's protocol on loopback ports, for tests and benchmarks."""

from collections.abc import Iterable

from confluent_kafka import Consumer, Producer, TopicPartition


class MockKafkaCluster:
    """Brokers inside this process, with one topic. A partition keeps only its newest 5 MB.

    Attributes:
        settings: The `kafka` section of a stream, with timeouts under which a killed consumer is replaced quickly.
    """

    def __init__(self, topic: str) -> None:
        self.topic = topic
        self._producer = Producer({"test.mock.num.brokers": 3, "compression.type": "zstd", "log_level": 3})
        metadata = self._producer.list_topics(topic, timeout=30)
        self._partitions = [TopicPartition(topic, number) for number in metadata.topics[topic].partitions]
        self.settings: dict[str, str | int] = {
            "bootstrap.servers": ",".join(f"{broker.host}:{broker.port}" for broker in metadata.brokers.values()),
            "group.id": "test",
            "session.timeout.ms": 3000,
            "heartbeat.interval.ms": 500,
        }

    def produce(self, values: Iterable[bytes | None], timestamp: int = 0) -> None:
        """Append `values` to the partitions in turn, and wait until the brokers have them."""
        for index, value in enumerate(values):
            self._producer.produce(self.topic, value, partition=index % len(self._partitions), timestamp=timestamp)
            if index % 50_000 == 0:  # Its queue holds 100,000 records.
                self._producer.flush()
        self._producer.flush()

    def count_committed(self) -> int:
        """Return the sum of the group's committed offsets."""
        consumer = Consumer({**self.settings})
        try:
            return sum(max(0, partition.offset) for partition in consumer.committed(self._partitions, timeout=30))
        finally:
            consumer.close()
