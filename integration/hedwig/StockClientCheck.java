import com.google.protobuf.ByteString;
import java.io.StringWriter;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Scanner;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import org.apache.hedwig.client.HedwigClient;
import org.apache.hedwig.client.api.MessageHandler;
import org.apache.hedwig.client.conf.ClientConfiguration;
import org.apache.hedwig.exceptions.PubSubException;
import org.apache.hedwig.filter.ClientMessageFilter;
import org.apache.hedwig.filter.MessageFilterBase;
import org.apache.hedwig.protocol.PubSubProtocol;
import org.apache.hedwig.protocol.PubSubProtocol.Message;
import org.apache.hedwig.protocol.PubSubProtocol.SubscribeRequest.CreateOrAttach;
import org.apache.hedwig.protocol.PubSubProtocol.SubscriptionEvent;
import org.apache.hedwig.protocol.PubSubProtocol.SubscriptionOptions;
import org.apache.hedwig.protocol.PubSubProtocol.SubscriptionPreferences;
import org.apache.log4j.Level;
import org.apache.log4j.Logger;
import org.apache.log4j.PatternLayout;
import org.apache.log4j.WriterAppender;

/**
 * Drives Hedwig's client, and exits with 1 at the first surprise. Each argument is a way to connect:
 * "host:port:tlsPort", then "simple" or "multiplexed", then "plain" or "tls", separated by commas.
 *
 * <p>It prints the topics that it has checked. Then, for each id on standard input, it waits until
 * all the topics that it has printed as "following" have delivered that message.
 */
public final class StockClientCheck {
  private static final ByteString SUBSCRIBER = ByteString.copyFromUtf8("s");

  /** More topics than hubs, so that some of them are reached by a redirect. */
  private static final int TOPICS = 4;

  private final String way;
  private final HedwigClient first;
  private final HedwigClient second;

  private StockClientCheck(String way) {
    this.way = way;
    first = connect(way.split(","));
    second = connect(way.split(","));
  }

  public static void main(String[] ways) {
    // Standard output is for the test, so the client's log is kept until something fails.
    StringWriter log = new StringWriter();
    Logger root = Logger.getRootLogger();
    root.removeAllAppenders();
    root.addAppender(new WriterAppender(new PatternLayout("%d %p %c{1}: %m%n"), log));
    root.setLevel(Level.INFO);
    try {
      Map<String, BlockingQueue<Message>> followed = new LinkedHashMap<>();
      for (String way : ways) {
        StockClientCheck check = new StockClientCheck(way);
        for (int index = 0; index < TOPICS; index++) {
          check.takeover(check.topic("takeover " + index), index == 0);
        }
        check.window(check.topic("window"));
        check.bound(check.topic("bound"));
        check.filters(check.topic("filters"));
        followed.put(way, check.follow(check.topic("followed")));
      }
      System.out.println("ready");
      for (Scanner input = new Scanner(System.in); input.hasNextLong(); ) {
        long id = input.nextLong();
        for (String way : ways) {
          root.info("Waiting for message " + id + " by " + way);
          // Nothing is consumed, so each resubscribe starts again from the first message.
          while (idOf(next(followed.get(way))) != id) {}
        }
        System.out.println("received " + id);
      }
      System.exit(0);
    } catch (Exception | AssertionError failure) {
      System.err.print(log);
      failure.printStackTrace();
      System.exit(1);
    }
  }

  private void takeover(ByteString topic, boolean tryUnforced) throws Exception {
    BlockingQueue<SubscriptionEvent> events = new LinkedBlockingQueue<>();
    first.getSubscriber().addSubscriptionListener((t, subscriber, event) -> events.add(event));
    BlockingQueue<Message> firstInbox = subscribe(first, topic, options());
    for (long id = 1; id <= 5; id++) {
      publish(topic, id, id);
      Message message = expectMessage(firstInbox, id);
      if (id == 3) {
        first.getSubscriber().consume(topic, SUBSCRIBER, message.getMsgId());
      }
    }
    // Closing puts the consume ahead of the next attach, which starts after it.
    first.getSubscriber().closeSubscription(topic, SUBSCRIBER);
    expectMessage(subscribe(first, topic, options()), 4);

    if (tryUnforced) {
      expectRefusal(second, topic, options(), "TOPIC_BUSY");
    }
    BlockingQueue<Message> secondInbox = subscribe(second, topic, options().setForceAttach(true));
    expectEqual(SubscriptionEvent.SUBSCRIPTION_FORCED_CLOSED, next(events));
    publish(topic, 6, 6);
    for (long id = 4; id <= 6; id++) {
      expectMessage(secondInbox, id);
    }
    expectEqual(0, events.size());
    second.getSubscriber().unsubscribe(topic, SUBSCRIBER);
    SubscriptionOptions.Builder attach = options().setCreateOrAttach(CreateOrAttach.ATTACH);
    expectRefusal(second, topic, attach, "CLIENT_NOT_SUBSCRIBED");
    System.out.println("checked " + topic.toStringUtf8());
  }

  private void window(ByteString topic) throws Exception {
    BlockingQueue<Message> inbox = subscribe(first, topic, options().setMessageWindowSize(2));
    publish(topic, 1, 3);
    expectMessage(inbox, 1);
    Message last = expectMessage(inbox, 2);
    publish(topic, 4, 6);
    expectEqual(0, inbox.size());
    first.getSubscriber().consume(topic, SUBSCRIBER, last.getMsgId());
    expectMessage(inbox, 3);
    expectMessage(inbox, 4);
    first.getSubscriber().closeSubscription(topic, SUBSCRIBER);
  }

  private void bound(ByteString topic) throws Exception {
    subscribe(first, topic, options().setMessageBound(2));
    first.getSubscriber().closeSubscription(topic, SUBSCRIBER);
    publish(topic, 1, 5);
    expectMessage(subscribe(first, topic, options()), 4);
    first.getSubscriber().closeSubscription(topic, SUBSCRIBER);
  }

  /** The client's filter gets its setting from what an earlier attach has stored. */
  private void filters(ByteString topic) throws Exception {
    expectRefusal(first, topic, options().setMessageFilter("a.Class"), "INVALID_MESSAGE_FILTER");
    subscribe(first, topic, options().setOptions(map("every", "3")));
    first.getSubscriber().closeSubscription(topic, SUBSCRIBER);

    BlockingQueue<Message> inbox = new LinkedBlockingQueue<>();
    second.getSubscriber().subscribe(topic, SUBSCRIBER, options().build());
    second.getSubscriber().startDeliveryWithFilter(topic, SUBSCRIBER, into(inbox), new EveryNth());
    publish(topic, 1, 6);
    expectMessage(inbox, 3);
    expectMessage(inbox, 6);
    second.getSubscriber().closeSubscription(topic, SUBSCRIBER);
  }

  private BlockingQueue<Message> follow(ByteString topic) throws Exception {
    System.out.println("following " + topic.toStringUtf8());
    return subscribe(first, topic, options().setEnableResubscribe(true));
  }

  private static final class EveryNth implements ClientMessageFilter {
    private long every;

    @Override
    public MessageFilterBase setSubscriptionPreferences(
        ByteString topic, ByteString subscriber, SubscriptionPreferences preferences) {
      every = Long.parseLong(preferences.getOptions().getEntries(0).getValue().toStringUtf8());
      return this;
    }

    @Override
    public boolean testMessage(Message message) {
      return idOf(message) % every == 0;
    }
  }

  private ByteString topic(String name) {
    return ByteString.copyFromUtf8(way + " " + name);
  }

  private static HedwigClient connect(String[] way) {
    ClientConfiguration configuration = new ClientConfiguration();
    var settings = configuration.getConf();
    settings.setProperty("default_server_host", way[0]);
    settings.setProperty("subscription_channel_sharing_enabled", way[1].equals("multiplexed"));
    settings.setProperty("ssl_enabled", way[2].equals("tls"));
    settings.setProperty("auto_send_consume_message_enabled", false);
    settings.setProperty("subscribe_reconnect_retry_wait_time", 200);
    return new HedwigClient(configuration);
  }

  private static SubscriptionOptions.Builder options() {
    return SubscriptionOptions.newBuilder()
        .setCreateOrAttach(CreateOrAttach.CREATE_OR_ATTACH)
        .setEnableResubscribe(false);
  }

  private static PubSubProtocol.Map.Builder map(String key, String value) {
    var entry = PubSubProtocol.Map.Entry.newBuilder().setKey(key);
    return PubSubProtocol.Map.newBuilder()
        .addEntries(entry.setValue(ByteString.copyFromUtf8(value)));
  }

  private void publish(ByteString topic, long from, long to) throws Exception {
    for (long id = from; id <= to; id++) {
      Message message =
          Message.newBuilder()
              .setBody(ByteString.copyFromUtf8(Long.toString(id)))
              .setHeader(
                  PubSubProtocol.MessageHeader.newBuilder().setProperties(map("from", "java")))
              .build();
      var receipt = second.getPublisher().publish(topic, message);
      expectEqual(id, receipt.getPublishedMsgId().getLocalComponent());
    }
  }

  private static BlockingQueue<Message> subscribe(
      HedwigClient client, ByteString topic, SubscriptionOptions.Builder options) throws Exception {
    BlockingQueue<Message> inbox = new LinkedBlockingQueue<>();
    client.getSubscriber().subscribe(topic, SUBSCRIBER, options.build());
    client.getSubscriber().startDelivery(topic, SUBSCRIBER, into(inbox));
    return inbox;
  }

  private static MessageHandler into(BlockingQueue<Message> inbox) {
    return (topic, subscriber, message, done, context) -> {
      inbox.add(message);
      done.operationFinished(context, null);
    };
  }

  private static long idOf(Message message) {
    return message.getMsgId().getLocalComponent();
  }

  private static <T> T next(BlockingQueue<T> queue) throws InterruptedException {
    T item = queue.poll(60, TimeUnit.SECONDS);
    expectEqual(true, item != null);
    return item;
  }

  private static Message expectMessage(BlockingQueue<Message> inbox, long id) throws Exception {
    Message message = next(inbox);
    expectEqual(id, idOf(message));
    expectEqual(Long.toString(id), message.getBody().toStringUtf8());
    expectEqual("from", message.getHeader().getProperties().getEntries(0).getKey());
    return message;
  }

  private static void expectRefusal(
      HedwigClient client, ByteString topic, SubscriptionOptions.Builder options, String status)
      throws Exception {
    try {
      subscribe(client, topic, options);
    } catch (PubSubException.ServiceDownException refusal) {
      if (!refusal.getMessage().contains(status)) {
        throw refusal;
      }
      return;
    }
    throw new AssertionError("expected " + status + " for " + topic.toStringUtf8());
  }

  private static void expectEqual(Object expected, Object actual) {
    if (!expected.equals(actual)) {
      throw new AssertionError("expected " + expected + ", but got " + actual);
    }
  }
}
