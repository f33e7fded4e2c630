import java.io.File;
import java.net.InetSocketAddress;
import org.apache.bookkeeper.proto.BookieServer;
import org.apache.hedwig.server.common.ServerConfiguration;
import org.apache.hedwig.server.netty.PubSubServer;
import org.apache.zookeeper.CreateMode;
import org.apache.zookeeper.ZooDefs;
import org.apache.zookeeper.ZooKeeper;
import org.apache.zookeeper.server.NIOServerCnxnFactory;
import org.apache.zookeeper.server.ZooKeeperServer;

/**
 * Runs two of Hedwig's own hubs, on ports 4080 and 4081, with a ZooKeeper and a bookie that store in
 * the folder args[0]. They listen on every interface, so it belongs in a network of its own.
 */
public final class StockCluster {
  private static final String ZOOKEEPER = "127.0.0.1:2181";

  private StockCluster() {}

  public static void main(String[] args) throws Exception {
    // The log goes to standard output, which nobody reads after "ready". A full pipe stops the hubs.
    org.apache.log4j.LogManager.getRootLogger().setLevel(org.apache.log4j.Level.OFF);
    startZooKeeper(new File(args[0], "zookeeper"));
    startBookie(new File(args[0], "bookie"));
    startHub(4080);
    startHub(4081);
    System.out.println("ready");
  }

  private static void startZooKeeper(File folder) throws Exception {
    NIOServerCnxnFactory listener = new NIOServerCnxnFactory();
    listener.configure(new InetSocketAddress("127.0.0.1", 2181), 100);
    // Long ticks make long sessions, which a busy machine does not let lapse.
    listener.startup(new ZooKeeperServer(folder, folder, 15_000));
    ZooKeeper session = new ZooKeeper(ZOOKEEPER, 30_000, event -> {});
    for (String path : new String[] {"/ledgers", "/ledgers/available"}) {
      session.create(path, new byte[0], ZooDefs.Ids.OPEN_ACL_UNSAFE, CreateMode.PERSISTENT);
    }
    session.close();
  }

  private static void startBookie(File folder) throws Exception {
    var configuration = new org.apache.bookkeeper.conf.ServerConfiguration();
    configuration.setZkServers(ZOOKEEPER).setAllowLoopback(true).setEntryLogSizeLimit(1 << 30);
    configuration.setJournalDirName(new File(folder, "journal").getPath());
    configuration.setLedgerDirNames(new String[] {new File(folder, "ledgers").getPath()});
    configuration.setDiskUsageThreshold(0.999f).setDiskUsageWarnThreshold(0.998f);
    // Otherwise each entry waits 200 ms for others to share its sync.
    configuration.setProperty("journalFlushWhenQueueEmpty", true);
    new BookieServer(configuration).start();
  }

  private static void startHub(int port) throws Exception {
    ServerConfiguration configuration = new ServerConfiguration();
    var settings = configuration.getConf();
    settings.setProperty("zk_host", ZOOKEEPER);
    settings.setProperty("zk_timeout", 30_000);
    settings.setProperty("server_port", port);
    settings.setProperty("ssl_server_port", port + 5796);
    for (String size : new String[] {"ensemble", "write_quorum", "ack_quorum"}) {
      settings.setProperty("bk_" + size + "_size", 1);
    }
    new PubSubServer(configuration).start();
  }
}
