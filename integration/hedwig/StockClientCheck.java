import com.google.protobuf.ByteString;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import org.apache.hedwig.client.HedwigClient;
import org.apache.hedwig.client.conf.ClientConfiguration;
import org.apache.hedwig.exceptions.PubSubException;
import org.apache.hedwig.protocol.PubSubProtocol;
import org.apache.hedwig.protocol.PubSubProtocol.Message;
import org.apache.hedwig.protocol.PubSubProtocol.SubscribeRequest.CreateOrAttach;
import org.apache.hedwig.protocol.PubSubProtocol.SubscriptionEvent;
import org.apache.hedwig.protocol.PubSubProtocol.SubscriptionOptions;

/**
 * Drives Hedwig's client against the server at args[0], with "simple", "multiplexed" or "tls"
 * channels as args[1] says. It prints each topic that it has checked, and exits with 1 at the first
 * surprise.
 */
public final class StockClientCheck {
  private static final ByteString SUBSCRIBER = ByteString.copyFromUtf8("s");

  /** More topics than hubs, so that some of them are reached by a redirect. */
  private static final int TOPICS = 6;

  private StockClientCheck() {}

  public static void main(String[] args) {
    try {
      HedwigClient first = connect(args[0], args[1]);
      HedwigClient second = connect(args[0], args[1]);
      for (int index = 0; index < TOPICS; index++) {
        String topic = args[0] + "/" + args[1] + "/" + index;
        check(first, second, ByteString.copyFromUtf8(topic), index == 0);
        System.out.println("checked " + topic);
      }
      System.exit(0);
    } catch (Exception | AssertionError failure) {
      failure.printStackTrace();
      System.exit(1);
    }
  }

  private static void check(
      HedwigClient first, HedwigClient second, ByteString topic, boolean tryUnforced)
      throws Exception {
    BlockingQueue<SubscriptionEvent> events = new LinkedBlockingQueue<>();
    first.getSubscriber().addSubscriptionListener((t, subscriber, event) -> events.add(event));
    BlockingQueue<Message> firstInbox = subscribe(first, topic, false);
    for (long id = 1; id <= 5; id++) {
      publish(second, topic, id);
      Message message = expectMessage(firstInbox, id);
      if (id == 3) {
        first.getSubscriber().consume(topic, SUBSCRIBER, message.getMsgId());
      }
    }
    // Closing puts the consume ahead of the next attach, which starts after it.
    first.getSubscriber().closeSubscription(topic, SUBSCRIBER);
    expectMessage(subscribe(first, topic, false), 4);

    if (tryUnforced) {
      try {
        subscribe(second, topic, false);
        throw new AssertionError("a held subscription was attached to without force");
      } catch (PubSubException.ServiceDownException busy) {
        expectEqual(true, busy.getMessage().contains("TOPIC_BUSY"));
      }
    }
    BlockingQueue<Message> secondInbox = subscribe(second, topic, true);
    expectEqual(SubscriptionEvent.SUBSCRIPTION_FORCED_CLOSED, events.poll(60, TimeUnit.SECONDS));
    publish(first, topic, 6);
    for (long id = 4; id <= 6; id++) {
      expectMessage(secondInbox, id);
    }
    expectEqual(0, events.size());
    second.getSubscriber().unsubscribe(topic, SUBSCRIBER);
  }

  private static HedwigClient connect(String address, String channels) {
    ClientConfiguration configuration = new ClientConfiguration();
    configuration.getConf().setProperty("default_server_host", address);
    configuration.getConf().setProperty("auto_send_consume_message_enabled", false);
    configuration
        .getConf()
        .setProperty("subscription_channel_sharing_enabled", channels.equals("multiplexed"));
    configuration.getConf().setProperty("ssl_enabled", channels.equals("tls"));
    return new HedwigClient(configuration);
  }

  private static void publish(HedwigClient client, ByteString topic, long id) throws Exception {
    PubSubProtocol.Map.Entry.Builder property =
        PubSubProtocol.Map.Entry.newBuilder()
            .setKey("from")
            .setValue(ByteString.copyFromUtf8("java"));
    Message message =
        Message.newBuilder()
            .setBody(ByteString.copyFromUtf8(Long.toString(id)))
            .setHeader(
                PubSubProtocol.MessageHeader.newBuilder()
                    .setProperties(PubSubProtocol.Map.newBuilder().addEntries(property)))
            .build();
    expectEqual(
        id, client.getPublisher().publish(topic, message).getPublishedMsgId().getLocalComponent());
  }

  private static BlockingQueue<Message> subscribe(
      HedwigClient client, ByteString topic, boolean force) throws Exception {
    SubscriptionOptions options =
        SubscriptionOptions.newBuilder()
            .setCreateOrAttach(CreateOrAttach.CREATE_OR_ATTACH)
            .setForceAttach(force)
            .setEnableResubscribe(false)
            .build();
    BlockingQueue<Message> inbox = new LinkedBlockingQueue<>();
    client.getSubscriber().subscribe(topic, SUBSCRIBER, options);
    client
        .getSubscriber()
        .startDelivery(
            topic,
            SUBSCRIBER,
            (t, subscriber, message, done, context) -> {
              inbox.add(message);
              done.operationFinished(context, null);
            });
    return inbox;
  }

  private static Message expectMessage(BlockingQueue<Message> inbox, long id) throws Exception {
    Message message = inbox.poll(60, TimeUnit.SECONDS);
    expectEqual(id, message == null ? null : message.getMsgId().getLocalComponent());
    expectEqual(Long.toString(id), message.getBody().toStringUtf8());
    expectEqual("from", message.getHeader().getProperties().getEntries(0).getKey());
    return message;
  }

  private static void expectEqual(Object expected, Object actual) {
    if (!expected.equals(actual)) {
      throw new AssertionError("expected " + expected + ", but got " + actual);
    }
  }
}
