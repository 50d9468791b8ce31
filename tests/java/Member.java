import com.alibaba.fastjson2.JSON;
import com.alibaba.fastjson2.JSONObject;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.time.Instant;
import java.util.List;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageExt;

/**
 * A stock push consumer that prints one JSON line for each message, as the probe plugin does.
 * Its argument is the name server, and its options are system properties.
 */
public final class Member {
    private static final int BODY_BYTES_SHOWN = 200;
    private static final long DRAIN_MILLIS = 20_000;
    private static final String LABEL = System.getProperty("label");
    private static final long SLEEP_MILLIS = Long.getLong("sleepMillis", 0);
    private static final FileOutputStream OUT = new FileOutputStream(FileDescriptor.out);

    private Member() {}

    @SuppressWarnings("deprecation") // The namespace that 4.x has.
    public static void main(String[] arguments) throws MQClientException {
        // Standard output is for deliveries alone, whatever a library prints.
        System.setOut(System.err);
        DefaultMQPushConsumer consumer = new DefaultMQPushConsumer(System.getProperty("group"));
        consumer.setNamespace(System.getProperty("namespace"));
        consumer.setNamesrvAddr(arguments[0]);
        // A JVM that starts on a busy machine can overrun the usual 3 s, and the client then gives up.
        consumer.setMqClientApiTimeout(60_000);
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.subscribe(System.getProperty("topic"), System.getProperty("tags", "*"));
        if (Boolean.getBoolean("broadcasting")) {
            consumer.setMessageModel(Enum.valueOf(consumer.getMessageModel().getDeclaringClass(), "BROADCASTING"));
        }
        if (Boolean.getBoolean("drain")) {
            consumer.setAwaitTerminationMillisWhenShutdown(DRAIN_MILLIS);
        }
        if (Boolean.getBoolean("orderly")) {
            consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
                handle(messages, context.getMessageQueue().getBrokerName());
                return ConsumeOrderlyStatus.SUCCESS;
            });
        } else {
            consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
                handle(messages, context.getMessageQueue().getBrokerName());
                return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
            });
        }
        Runtime.getRuntime().addShutdownHook(new Thread(consumer::shutdown));
        consumer.start();
    }

    private static void handle(List<MessageExt> messages, String broker) {
        for (MessageExt message : messages) {
            long began = nowMicros();
            try {
                if (SLEEP_MILLIS > 0) {
                    Thread.sleep(SLEEP_MILLIS);
                }
                print(describe(message, broker).fluentPut("began_us", began).fluentPut("ended_us", nowMicros()));
            } catch (InterruptedException | IOException error) {
                throw new IllegalStateException(error);
            }
        }
    }

    private static JSONObject describe(MessageExt message, String broker) {
        byte[] body = message.getBody();
        return new JSONObject()
            .fluentPut("id", message.getMsgId())
            .fluentPut("topic", message.getTopic())
            .fluentPut("broker", broker)
            .fluentPut("queue", message.getQueueId())
            .fluentPut("offset", message.getQueueOffset())
            .fluentPut("attempt", message.getReconsumeTimes() + 1)
            .fluentPut("tag", message.getTags())
            .fluentPut("key", key(message))
            .fluentPut("body", new String(body, 0, Math.min(body.length, BODY_BYTES_SHOWN), StandardCharsets.UTF_8))
            .fluentPut("label", LABEL)
            .fluentPut("born_at", message.getBornTimestamp());
    }

    private static String key(MessageExt message) {
        return message.getKeys() == null ? null : message.getKeys().split(" ")[0];
    }

    private static synchronized void print(JSONObject line) throws IOException {
        OUT.write((JSON.toJSONString(line) + "\n").getBytes(StandardCharsets.UTF_8));
    }

    private static long nowMicros() {
        Instant now = Instant.now();
        return now.getEpochSecond() * 1_000_000 + now.getNano() / 1_000;
    }
}
