import com.alibaba.fastjson2.JSON;
import com.alibaba.fastjson2.JSONObject;
import java.io.IOException;
import java.io.PrintStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashSet;
import java.util.List;
import org.apache.rocketmq.client.consumer.AllocateMessageQueueStrategy;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragelyByCircle;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueByConfig;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueByMachineRoom;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueConsistentHash;
import org.apache.rocketmq.common.message.MessageQueue;

/** For each JSON line of a file, prints the queues that the Java client's own strategy gives to one member. */
public final class Allocate {
    private Allocate() {}

    public static void main(String[] arguments) throws IOException {
        PrintStream answers = new PrintStream(System.out, true, "UTF-8");
        System.setOut(System.err);
        for (String line : Files.readAllLines(Path.of(arguments[0]))) {
            JSONObject question = JSON.parseObject(line);
            // The client sorts both lists before it asks a strategy.
            List<MessageQueue> queues = question.getList("queues", MessageQueue.class).stream().sorted().toList();
            List<String> members = question.getList("members", String.class).stream().sorted().toList();
            answers.println(JSON.toJSONString(strategy(question).allocate("g", question.getString("own"), queues, members)));
        }
    }

    private static AllocateMessageQueueStrategy strategy(JSONObject question) {
        switch (question.getString("strategy")) {
            case "average":
                return new AllocateMessageQueueAveragely();
            case "circle":
                return new AllocateMessageQueueAveragelyByCircle();
            case "consistent-hash":
                return new AllocateMessageQueueConsistentHash(question.getIntValue("virtual_nodes"));
            case "machine-room":
                AllocateMessageQueueByMachineRoom byRoom = new AllocateMessageQueueByMachineRoom();
                byRoom.setConsumeridcs(new HashSet<>(question.getList("rooms", String.class)));
                return byRoom;
            case "config":
                AllocateMessageQueueByConfig byConfig = new AllocateMessageQueueByConfig();
                byConfig.setMessageQueueList(question.getList("listed", MessageQueue.class));
                return byConfig;
            default:
                throw new IllegalArgumentException(question.getString("strategy"));
        }
    }
}
