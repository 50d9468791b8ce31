import com.alibaba.fastjson2.JSON;
import com.alibaba.fastjson2.JSONObject;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/**
 * A stock producer that sends a file of JSON lines and prints a receipt for each.
 * Its arguments are the name server, the topic and the file.
 */
public final class Producer {
    private static final int SEND_TIMEOUT_MILLIS = 60_000;
    private static final int ROUTE_TRIES = 5;

    private Producer() {}

    public static void main(String[] arguments) throws Exception {
        // Standard output is for receipts alone, whatever a library prints.
        PrintStream receipts = System.out;
        System.setOut(System.err);
        String topic = arguments[1];
        TransactionMQProducer producer = new TransactionMQProducer("java-producer");
        producer.setTransactionListener(new RollBackOnRequest());
        producer.setNamesrvAddr(arguments[0]);
        producer.setSendMsgTimeout(SEND_TIMEOUT_MILLIS);
        producer.setMqClientApiTimeout(SEND_TIMEOUT_MILLIS);
        producer.start();
        try {
            List<MessageQueue> queues = queues(producer, topic);
            List<JSONObject> orders = Files.readAllLines(Path.of(arguments[2])).stream().map(JSON::parseObject).toList();
            if (Boolean.getBoolean("batch")) {
                List<Message> batch = orders.stream().map(order -> message(topic, order)).toList();
                receipts.println(receipt(producer.send(batch, queues.get(0))));
                return;
            }
            if (Boolean.getBoolean("reuse")) {
                Message reused = message(topic, orders.getFirst());
                for (JSONObject order : orders) {
                    reused.setBody(order.getString("body").getBytes(StandardCharsets.UTF_8));
                    receipts.println(receipt(producer.send(reused, queues.getFirst())));
                }
                return;
            }
            int turn = 0;
            for (JSONObject order : orders) {
                MessageQueue queue = queues.get(order.getIntValue("queue", turn++) % queues.size());
                receipts.println(receipt(Boolean.getBoolean("transactions")
                        ? producer.sendMessageInTransaction(message(topic, order), null)
                        : producer.send(message(topic, order), queue)));
            }
        } finally {
            producer.shutdown();
        }
    }

    /** The client allows a fixed few seconds for this, which a JVM that is starting on a busy machine can overrun. */
    private static List<MessageQueue> queues(TransactionMQProducer producer, String topic) throws MQClientException {
        for (int tries = 1; ; tries++) {
            try {
                return producer.fetchPublishMessageQueues(topic).stream().sorted().toList();
            } catch (MQClientException error) {
                if (tries == ROUTE_TRIES) {
                    throw error;
                }
            }
        }
    }

    private static final class RollBackOnRequest implements TransactionListener {
        @Override
        public LocalTransactionState executeLocalTransaction(Message message, Object argument) {
            boolean isAsked = new String(message.getBody(), StandardCharsets.UTF_8).equals("rollback");
            return isAsked ? LocalTransactionState.ROLLBACK_MESSAGE : LocalTransactionState.COMMIT_MESSAGE;
        }

        @Override
        public LocalTransactionState checkLocalTransaction(MessageExt message) {
            return executeLocalTransaction(message, null);
        }
    }

    private static Message message(String topic, JSONObject order) {
        Message message = new Message(topic, order.getString("body").getBytes(StandardCharsets.UTF_8));
        order.getJSONObject("properties")
            .forEach((name, value) -> MessageAccessor.putProperty(message, name, (String) value));
        return message;
    }

    private static JSONObject receipt(SendResult result) {
        return new JSONObject()
            .fluentPut("id", result.getMsgId())
            .fluentPut("broker", result.getMessageQueue().getBrokerName())
            .fluentPut("queue", result.getMessageQueue().getQueueId())
            .fluentPut("offset", result.getQueueOffset());
    }
}
