<!-- Only lists the jars that tests/setup fetches: Apache's servers, its client and their dependencies. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>fairing</groupId>
  <artifactId>apache-rocketmq</artifactId>
  <version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-namesrv</artifactId>
      <version>${rocketmq.version}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-broker</artifactId>
      <version>${rocketmq.version}</version>
    </dependency>
    <!-- The test programs use it, and 4.x does not bring it. -->
    <dependency>
      <groupId>com.alibaba.fastjson2</groupId>
      <artifactId>fastjson2</artifactId>
      <version>2.0.63</version>
    </dependency>
  </dependencies>
</project>
