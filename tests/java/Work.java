import com.alibaba.fastjson2.JSON;
import com.zaxxer.hikari.HikariDataSource;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.util.List;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import redis.clients.jedis.Pipeline;
import redis.clients.jedis.RedisClient;

/** What the benchmark's Java contender does with a batch, besides counting it. Each matches one of the plugins. */
public interface Work {
    void run(List<MessageExt> messages) throws Exception;

    /** The parser skips the fields that are not named here. */
    final class Order {
        public long id;
        public String customer;
        public long cents;
    }

    static Work named(String name, String target, String nameServer) throws MQClientException {
        return switch (name) {
            case "sql" -> sql(target);
            case "redis" -> redis(target);
            case "http" -> http(target);
            case "publish" -> publish(target, nameServer);
            default -> throw new IllegalArgumentException(name);
        };
    }

    private static Work sql(String url) {
        HikariDataSource pool = new HikariDataSource();
        pool.setJdbcUrl(url);
        pool.setMaximumPoolSize(16);
        pool.setAutoCommit(false);
        return messages -> {
            try (Connection connection = pool.getConnection();
                 PreparedStatement insert = connection.prepareStatement("INSERT INTO orders VALUES (?, ?, ?)")) {
                for (MessageExt message : messages) {
                    Order order = JSON.parseObject(message.getBody(), Order.class);
                    insert.setLong(1, order.id);
                    insert.setString(2, order.customer);
                    insert.setLong(3, order.cents);
                    insert.addBatch();
                }
                insert.executeBatch();
                connection.commit();
            }
        };
    }

    private static Work redis(String url) {
        RedisClient client = RedisClient.create(URI.create(url));
        return messages -> {
            try (Pipeline pipeline = client.pipelined()) {
                for (MessageExt message : messages) {
                    Order order = JSON.parseObject(message.getBody(), Order.class);
                    pipeline.incrBy(order.customer.substring(0, 6), order.cents);
                }
            }
        };
    }

    private static Work http(String url) {
        HttpClient client = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).executor(Runnable::run).build();
        URI uri = URI.create(url);
        return messages -> {
            for (MessageExt message : messages) {
                HttpRequest request = HttpRequest.newBuilder(uri)
                    .headers("content-type", "application/json", "fairing-id", message.getMsgId())
                    .headers("fairing-topic", message.getTopic(), "fairing-attempt", "1", "fairing-tag", message.getTags())
                    .POST(HttpRequest.BodyPublishers.ofByteArray(message.getBody()))
                    .build();
                client.send(request, HttpResponse.BodyHandlers.discarding());
            }
        };
    }

    private static Work publish(String topic, String nameServer) throws MQClientException {
        DefaultMQProducer producer = new DefaultMQProducer("work");
        producer.setNamesrvAddr(nameServer);
        producer.start();
        return messages -> producer.send(
            messages.stream().map(message -> new Message(topic, message.getTags(), message.getBody())).toList());
    }
}
