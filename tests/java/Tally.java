import com.alibaba.fastjson2.JSON;
import com.alibaba.fastjson2.JSONException;
import java.util.List;
import java.util.concurrent.atomic.LongAdder;
import java.util.function.Consumer;
import org.apache.rocketmq.acl.common.AclClientRPCHook;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.MessageSelector;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageExt;

/**
 * The benchmark's Java contender: a stock push consumer that does the tally plugin's work, and keeps printing how many
 * messages it has handled and their sum. Its arguments are the name server, the group and the topic. System
 * properties tune it, or give it other work.
 */
public final class Tally {
    private static final long REPORT_MILLIS = 20;
    private static final int DEAD_LETTER = -1;

    /** The parser skips the fields that are not named here. */
    public static final class Order {
        public long cents;
    }

    private Tally() {}

    public static void main(String[] arguments) throws MQClientException, InterruptedException {
        LongAdder handled = new LongAdder();
        LongAdder cents = new LongAdder();
        for (int number = 0; number < Integer.getInteger("groups", 1); number++) {
            start(arguments, arguments[1] + "-" + number, handled, cents);
        }
        while (true) {
            System.out.println(handled.sum() + " " + cents.sum());
            Thread.sleep(REPORT_MILLIS);
        }
    }

    // Sending one message back is deprecated, but nothing else fails it without its batch.
    @SuppressWarnings("deprecation")
    private static void start(String[] arguments, String group, LongAdder handled, LongAdder cents)
            throws MQClientException {
        String user = System.getProperty("user");
        AclClientRPCHook signer =
                user == null ? null : new AclClientRPCHook(new SessionCredentials(user, System.getProperty("secret")));
        DefaultMQPushConsumer consumer = new DefaultMQPushConsumer(group, signer, new AllocateMessageQueueAveragely());
        // So that the groups share their connections.
        consumer.setInstanceName(arguments[1]);
        consumer.setNamesrvAddr(arguments[0]);
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        String sql = System.getProperty("sql");
        String tags = System.getProperty("tags", "*");
        consumer.subscribe(arguments[2], sql == null ? MessageSelector.byTag(tags) : MessageSelector.bySql(sql));
        if (Boolean.getBoolean("broadcasting")) {
            consumer.setMessageModel(Enum.valueOf(consumer.getMessageModel().getDeclaringClass(), "BROADCASTING"));
        }
        tune(consumer);
        Work tally = messages -> {
            long sum = 0;
            for (MessageExt message : messages) {
                try {
                    sum += JSON.parseObject(message.getBody(), Order.class).cents;
                } catch (JSONException error) {
                    consumer.sendMessageBack(message, DEAD_LETTER, message.getBrokerName());
                    handled.decrement();
                }
            }
            cents.add(sum);
        };
        String name = System.getProperty("work");
        Work work = name == null ? tally : Work.named(name, System.getProperty("target"), arguments[0]);
        Consumer<List<MessageExt>> handle = messages -> {
            try {
                work.run(messages);
            } catch (Exception error) {
                error.printStackTrace();
                Runtime.getRuntime().halt(1);
            }
            handled.add(messages.size());
        };
        if (Boolean.getBoolean("orderly")) {
            consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
                handle.accept(messages);
                return ConsumeOrderlyStatus.SUCCESS;
            });
        } else {
            consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
                handle.accept(messages);
                return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
            });
        }
        consumer.start();
    }

    private static void tune(DefaultMQPushConsumer consumer) {
        consumer.setConsumeThreadMin(Integer.getInteger("threads", consumer.getConsumeThreadMin()));
        consumer.setConsumeThreadMax(Integer.getInteger("threads", consumer.getConsumeThreadMax()));
        consumer.setConsumeMessageBatchMaxSize(Integer.getInteger("batch", consumer.getConsumeMessageBatchMaxSize()));
        consumer.setPullBatchSize(Integer.getInteger("pull", consumer.getPullBatchSize()));
        consumer.setPullThresholdForQueue(Integer.getInteger("buffered", consumer.getPullThresholdForQueue()));
        consumer.setConsumeConcurrentlyMaxSpan(Integer.getInteger("span", consumer.getConsumeConcurrentlyMaxSpan()));
        consumer.setClientCallbackExecutorThreads(
            Integer.getInteger("callbackThreads", consumer.getClientCallbackExecutorThreads()));
    }
}
